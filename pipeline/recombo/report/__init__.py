"""What people read: the verdict, the combination grid and report.html."""
