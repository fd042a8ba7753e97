# EVOLVE-BLOCK-START
def schedule(jobs):
    """The earliest due date first."""
    return sorted(range(len(jobs)), key=lambda index: jobs[index][1])


# EVOLVE-BLOCK-END

if __name__ == "__main__":
    print(schedule([(4, 9, 1), (2, 3, 5), (6, 7, 2)]))
