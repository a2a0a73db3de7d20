"""The variants of a module's methods, and how the module comes to run them."""
