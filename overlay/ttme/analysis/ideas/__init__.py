"""Idea combination rates, computed from model-labelled programs."""
