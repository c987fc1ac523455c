"""Child processes and their messages. Workers and preparing jobs both use them."""
