"""`python -m usp_ros.cli`, for a host where the package is not installed."""

from usp_ros.cli.main import main

main()
