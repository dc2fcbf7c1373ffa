"""The models on this machine: what they take, how fast they will run, and their removal."""
