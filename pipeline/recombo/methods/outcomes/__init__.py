"""The methods that predict an outcome from the factors."""
