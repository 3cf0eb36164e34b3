"""The EM loop, its starting points and its monitor."""
