"""Code generators and drivers, one folder for each device family."""
