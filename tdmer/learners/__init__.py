"""Learners: each says how its model grows, and declares its stages and losses."""
