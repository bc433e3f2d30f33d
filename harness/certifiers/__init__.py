"""The methods of `--certify`, one to a file."""
