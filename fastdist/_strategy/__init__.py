"""Strategies, their replicas and variables, and everything that takes a Variable."""
