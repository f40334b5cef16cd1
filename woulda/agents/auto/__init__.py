"""The agent `auto`: what the graph allows, what is believed, and what each arm is worth playing."""
