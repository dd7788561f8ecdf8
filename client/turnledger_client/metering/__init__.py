"""What every integration shares: bounds, holds, and reading streams to their end."""
