"""Simulated substation scenes."""
