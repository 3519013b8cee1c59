"""Makes the runner's players out of policies, scripts and whatever else can act."""
