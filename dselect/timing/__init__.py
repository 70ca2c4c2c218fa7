"""What the policies learn about devices: run times, backlogs, health, and the store that keeps them."""
