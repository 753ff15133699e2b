"""The production state machine on a virtual clock, among crashes, freezes and lost replies."""
