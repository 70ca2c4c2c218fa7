"""The tuning store: one SQLite file of timings and kernel configurations.

store     one user's handle, which never lets trouble with the file stop the work
file      the format, transactions, and what can be wrong with them
rows      what the tables hold; `keys` spells a call's key for them
archive   carries a policy's model to the store and back
"""
