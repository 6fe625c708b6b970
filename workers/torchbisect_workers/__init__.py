"""What runs on a node. Every module is private: the command line is the interface."""

__version__ = "0.1.0"
