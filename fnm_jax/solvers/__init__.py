"""The driver: it sizes the rules, runs the compiled loops in stages, and checks what they return."""
