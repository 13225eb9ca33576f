"""Each token's position, id and cache slots, found on the device from the requests' lengths."""
