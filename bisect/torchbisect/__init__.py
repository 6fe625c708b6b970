"""The controller. Every module is private: the command line is the interface."""
