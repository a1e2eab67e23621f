"""Say why a function or a line keeps compiling. Nothing here decides what runs."""
