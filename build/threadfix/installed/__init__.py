"""Inspect, patch and restore the torch that an environment already has."""
