"""How often the reply guard catches a fault, and how often it rejects a real reply."""
