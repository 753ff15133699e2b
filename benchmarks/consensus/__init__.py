"""Voting, measured on recorded answers."""
