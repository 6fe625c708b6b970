"""The search cores. They are pure: told what builds did, they say what to run next."""
