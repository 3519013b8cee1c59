"""One HTTP app for episodes, which `reinforge serve` and `env: external` each give a service of their own."""
