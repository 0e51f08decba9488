"""How good a plan is. Every time here is simulated."""
