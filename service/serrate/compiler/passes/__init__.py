"""Passes: functions from Program to Program. `pipeline.py` lists them."""
