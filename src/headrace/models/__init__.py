"""Networks, and the policy that is made of them."""
