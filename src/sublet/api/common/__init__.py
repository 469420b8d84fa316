"""What all routes share: guards, bodies, uploads and errors."""
