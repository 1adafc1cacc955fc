"""What `easgd launch` costs: the time until it trains, and its tunnel against a direct link."""
