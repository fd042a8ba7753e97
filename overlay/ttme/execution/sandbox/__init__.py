"""Process isolation with bubblewrap, Landlock and seccomp."""
