"""The mathematics of learning (losses, targets, exploration, schedules), and the checking of their settings."""
