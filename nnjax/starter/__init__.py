"""Looking at a user's data, and writing a config that suits it: `nnjax new --from`."""
