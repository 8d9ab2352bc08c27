"""What the driver, agents and workers say to each other, and the memory that they share."""
