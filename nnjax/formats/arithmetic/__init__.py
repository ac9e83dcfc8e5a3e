"""The ways in which runtimes compute operators on codes. All run with 64-bit types enabled."""
