"""From a raw observation to an env action: spaces, preprocessing, networks and `Policy`."""
