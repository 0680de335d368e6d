"""The commands that go to a team server after `burnish login`."""
