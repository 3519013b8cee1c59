"""Who plays whom: policies by agent, self-play and duels."""
