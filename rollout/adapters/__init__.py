"""Drop-in replacements for other libraries' env runners. Each imports only its own host."""
