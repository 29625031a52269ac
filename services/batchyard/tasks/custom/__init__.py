"""What a user's own model needs: its classes imported, its declared tensors checked, and raw tensors."""
