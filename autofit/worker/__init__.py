"""What runs inside a worker: the fork server, one trial, and its checks. The user's process imports none of it."""
