"""What several fixes are built from. No fix is declared here."""
