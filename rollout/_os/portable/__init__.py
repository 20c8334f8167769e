"""The portable back end, for macOS: POSIX calls and psutil. See `linux` for what each is for."""
