"""Which policy plays which agent, self-play against snapshots, and matches between policies."""
