"""What the Hopper back ends of the delta rule and of linear attention share: scheduling, and the launch before it."""
