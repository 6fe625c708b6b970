"""PyTorch's history and the user's checkout, as git knows them."""
