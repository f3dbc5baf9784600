"""What runs a rank's steps."""
