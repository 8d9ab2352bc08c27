"""What a worker on an accelerator needs in order to use little memory there, and seldom wait."""
