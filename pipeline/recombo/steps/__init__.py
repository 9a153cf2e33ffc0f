"""What each stage does, given a study and a backend to run on."""
