"""fusedact"""
