"""From predictions and outcomes to every figure of merit."""
