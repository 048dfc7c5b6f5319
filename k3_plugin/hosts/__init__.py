"""What any adapter needs: version checks, checked patches and the launcher."""
